# The shape of Llama-3 405B, for `hyper-parallel plan` and `hyper-parallel verify`.
model:
  vocab_size: 128256
  hidden_size: 16384
  intermediate_size: 53248
  num_hidden_layers: 126
  num_attention_heads: 128
  num_key_value_heads: 8
  rope_theta: 500000
data: {max_seq_len: 8192}
train:
  global_batch_size: 2048
  accelerator: {tp: 8, pp: 16, pp_schedule: interleaved, pp_stages_per_rank: 4}
  mixed_precision: {enabled: true}
