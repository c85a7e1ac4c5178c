"""This folder goes on the path of the vLLM that lorafit starts, whose environment may have no lorafit."""
