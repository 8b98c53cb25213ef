model:
  weights_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_path: chats.jsonl
  eval_ratio: 0.1
  max_seq_len: 256
train:
  epochs: 1
  global_batch_size: 1
  optimizer: {lr: 1e-4}
  checkpoint: {output_dir: runs/captain}
