# LoRA on a chat model, on either framework and in any layout. examples/fine_tuning/make_chats.py writes such chats.
#   hyper-parallel train examples/smollm2_lora.yaml --nproc 2
#   hyper-parallel export runs/lora adapter
model:
  weights_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, alpha: 16, dropout: 0.05, base_dtype: bfloat16}
data:
  train_path: chats.jsonl
  max_seq_len: 256
train:
  epochs: 2
  global_batch_size: 2
  optimizer: {lr: 5e-4}
  checkpoint: {output_dir: runs/lora}
