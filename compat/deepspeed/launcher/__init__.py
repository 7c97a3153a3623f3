"""DeepSpeed's launcher is `dsbackend run`."""
