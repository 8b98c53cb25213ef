# The shape of Qwen3-30B-A3B, on 32 ranks. To fine-tune it, give `weights_path: Qwen/Qwen3-30B-A3B` instead.
model:
  name: qwen3_moe
  vocab_size: 151936
  hidden_size: 2048
  intermediate_size: 6144
  moe_intermediate_size: 768
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  rope_theta: 1000000
  router_aux_loss_coef: 0.001
  router_aux_loss_scope: model
data: {max_seq_len: 4096}
train:
  global_batch_size: 256
  accelerator: {ep: 8}
  mixed_precision: {enabled: true}
  gradient_checkpointing: {activation_checkpoint: full}
