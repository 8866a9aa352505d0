"""Runs llama.cpp's converter on a tiny checkpoint, whose vocabulary it would not recognise.

python convert_with_llama_cpp.py LLAMA_CPP_SOURCE FOLDER FILE
"""

import runpy
import sys
from pathlib import Path

source, folder, file = map(Path, sys.argv[1:])
sys.path[:1] = [str(source), str(source / "gguf-py")]

import conversion  # noqa: E402
from conversion.base import ModelBase, ModelType, TextModel  # noqa: E402

architecture = conversion.get_model_architecture(
    ModelBase.load_hparams(folder, False), ModelType.TEXT
)
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
conversion.get_model_class(architecture).set_vocab = TextModel._set_vocab_gpt2
sys.argv[1:] = [str(folder), "--outfile", str(file), "--outtype", "bf16"]
runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
