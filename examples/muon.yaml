# A small mixture of experts, pretrained with Muon on the text of Python's own documentation.
#   hyper-parallel train examples/muon.yaml --nproc 2
model:
  name: moe
  hidden_size: 128
  intermediate_size: 176
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  num_experts: 4
data: {max_seq_len: 64}
train:
  global_batch_size: 24
  micro_batch_size: null
  optimizer:
    name: muon
    lr: 3e-3  # as for AdamW, which trains the embedding, the head and the norms
    weight_decay: 0.1
    decay_norms_and_biases: false
    lr_decay_style: wsd
  checkpoint: {output_dir: runs/muon}
