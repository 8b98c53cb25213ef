# A small Llama on the text of Python's own documentation.
model: {hidden_size: 128, intermediate_size: 352, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2}
data: {max_seq_len: 64}
train:
  global_batch_size: 24
  micro_batch_size: null
  optimizer: {lr: 3e-3}
  checkpoint: {output_dir: runs/demo}
