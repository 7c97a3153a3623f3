"""DeepSpeed has removed its compression library. DeepSpeed-Chat still imports two helpers from here."""
