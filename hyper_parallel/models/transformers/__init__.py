"""Splits unmodified transformers models. Its modules import torch and transformers, so they are loaded on first use."""
