"""The files of transformers and PEFT: plain weights, adapters, and the folders of a Trainer run."""
