// vLLM includes this private header of oneDNN's. What it needs from it is in memory.hpp.
