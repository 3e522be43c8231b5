"""Certify a pretrained sentiment classifier on your own labelled sentences. It needs transformers and pandas.

The file is a CSV with the columns text and label, where a label is POSITIVE or NEGATIVE. The sentences must be drawn at
random from those that the model will meet, and must not have trained or chosen it.
"""

import argparse

import pandas
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from torchlt import losses, risk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", help="the path of the CSV file")
parser.add_argument(
    "--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", help="a name or a folder"
)
args = parser.parse_args()

table = pandas.read_csv(args.sentences, dtype=str, keep_default_na=False)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model).to(
    "cuda" if torch.cuda.is_available() else "cpu"
)


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    return {**tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt"), "labels": labels}


loader = DataLoader(
    list(zip(table["text"], table["label"].str.upper(), strict=True)), batch_size=32, collate_fn=collate
)
print(risk.certify(model, loader, losses.ZeroOneLoss()))
