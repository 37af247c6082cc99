"""How each peer takes over a module. Plain eager needs nothing."""

from benchmarks.contenders import bf16, inductor, openvino

PEERS = {"openvino": openvino.convert, "inductor": inductor.convert, "eager-bf16": bf16.in_bf16}
