"""`make bench-peers`: twostroke beside llama.cpp and vLLM."""
