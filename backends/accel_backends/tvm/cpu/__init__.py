"""x86 processors: vector templates, compiled by LLVM and run on PyTorch's threads."""
