__version__ = "0.1.0"

# The DeepSpeed release whose API we follow. Clients pick their behaviour by it.
DEEPSPEED_VERSION = "0.20.3"
