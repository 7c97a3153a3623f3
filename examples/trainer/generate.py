"""Load the saved model with plain transformers, in one process, and let it continue a sentence."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

folder = sys.argv[1]
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
prompt = tokenizer("If a class defines", add_special_tokens=False, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=40, no_repeat_ngram_size=3, pad_token_id=tokenizer.eos_token_id)
print(f"from_pretrained({folder!r}) says: {tokenizer.decode(tokens[0], skip_special_tokens=True)}")
