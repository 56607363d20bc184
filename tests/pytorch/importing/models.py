"""Small random configurations of real architectures, each with its example inputs."""

import torch
import transformers


def tokens(rows=2, length=6):
    return torch.randint(low=1, high=50, size=(rows, length))


def padded(rows=2, length=6):
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": tokens(rows, length), "attention_mask": mask}


def encoder_layer():
    layer = torch.nn.TransformerEncoderLayer(
        d_model=16, nhead=2, dim_feedforward=24, dropout=0.0, batch_first=True
    )
    return layer, {
        "src": torch.randn(2, 6, 16),
        "src_key_padding_mask": padded()["attention_mask"] == 0,
    }


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5
    )
    inputs = {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 4, 2])}
    return transformers.ResNetForImageClassification(config).train(), inputs


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50,
        n_positions=16,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    inputs = padded() | {"labels": tokens(), "use_cache": False}
    return transformers.GPT2LMHeadModel(config).eval(), inputs


def distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=50, max_position_embeddings=16, dim=16, n_layers=1, n_heads=2, hidden_dim=24
    )
    return transformers.DistilBertForMaskedLM(config).eval(), padded() | {"labels": tokens()}


def t5(feed_forward_proj="relu"):
    config = transformers.T5Config(
        vocab_size=50,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        feed_forward_proj=feed_forward_proj,
    )
    inputs = padded() | {"labels": tokens(length=4), "use_cache": False}
    return transformers.T5ForConditionalGeneration(config).eval(), inputs
