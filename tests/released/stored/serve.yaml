version: 1
model: model
Served-Model-Name: 007
max_model_len: 1,024
host: 127.0.0.1
api-key: from-the-file
chat-template: thinking.jinja
cors-origins: [http://localhost:3000, "http://localhost:4000/"]
max-body-bytes: 1e4
prefill: 0
decode: 1
device: CPU
threads: 1
reproducible: yes
activations: float32
kv-dtype: float32
kv-tokens: 2_048
overlap: off
quantize:
draft: head-v1
draft-length: 1-16:3,17-:2
golden-table: golden.yaml
golden-model: Owner/Pinned
thinking: off
heartbeat-timeout: 7.5
log-text: no
