"""Turns files into rows, rows into tokens with loss masks, and batches into packs."""
