"""DeepSpeed's JSON config as frozen models. Nothing here imports torch or logs.

`load_config` reads the text (source.py), matches each written key to a field (keys.py), lets pydantic convert the
values (values.py), says what each key will do (effects.py) and checks keys against each other (rules.py).
root.py declares the top level and names the file of each section.
"""

from dsbackend.config.load import load_config
from dsbackend.config.root import BatchSizes, Config

__all__ = ["BatchSizes", "Config", "load_config"]
