"""A language model from the Hugging Face hub to an answer from ExecuTorch's own text runner.

python examples/chat.py "Why is the sky blue?"

The first run exports the model to app/, and later runs use that folder. It needs exportslim[transformers].
"""

import sys
from pathlib import Path

import transformers
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

import exportslim

app = Path("app")
if not app.exists():
    exportslim.export("HuggingFaceTB/SmolLM2-135M-Instruct", app, quantize="int4")

message = {"role": "user", "content": " ".join(sys.argv[1:]) or "Tell me a story about a lighthouse keeper."}
tokenizer = transformers.AutoTokenizer.from_pretrained(app)
prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)

runner = TextLLMRunner(str(app / "model.pte"), str(app / "tokenizer.json"))
runner.generate(prompt, GenerationConfig(max_new_tokens=200, echo=False))  # It prints each token.
