# The shape of DeepSeek-V3, on 2,048 ranks. To fine-tune it, give the `weights_path` of a bfloat16 copy instead.
model:
  name: deepseek_v3
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  moe_intermediate_size: 2048
  num_hidden_layers: 61
  first_k_dense_replace: 3
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  n_group: 8
  topk_group: 4
  routed_scaling_factor: 2.5
  rope_scaling: {rope_type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1, mscale_all_dim: 1}
  router_bias_update_rate: 0.001
data: {max_seq_len: 4096}
train:
  global_batch_size: 15360
  accelerator: {pp: 16, ep: 64, pp_schedule: interleaved}
  mixed_precision: {enabled: true}
  gradient_checkpointing: {activation_checkpoint: full}
