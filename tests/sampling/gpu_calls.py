"""Run by vLLM's own Python: passes what lorafit sends to a GPU server through the code that parses it there."""

import inspect
import json
import math
import sys
from pathlib import Path

import torch
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.weight_transfer import ipc_engine, nccl_common, nccl_engine, packed_tensor
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
from vllm.utils.argparse_utils import FlexibleArgumentParser

sent = json.loads(Path(sys.argv[1]).read_text())
parser = make_arg_parser(FlexibleArgumentParser())
servers = [parser.parse_args(words) for words in sent["command_lines"]]
group = nccl_common.NCCLWeightTransferInitInfo(**sent["nccl_init"])
nccl = nccl_engine.NCCLWeightTransferUpdateInfo(**sent["nccl_update"])
ipc = ipc_engine.IPCWeightTransferUpdateInfo(**sent["ipc_update"])
data = torch.tensor(sent["bucket"], dtype=torch.uint8)


def unpack(update, chunk_bytes):
    """As both of its packed receivers do. They must expect one chunk, of just the bucket's size."""
    unpacker = packed_tensor._Unpacker(chunk_bytes, views=True)
    unpacker.feed(update.names, zip(update.shapes, [getattr(torch, name) for name in update.dtype_names], strict=True))
    [chunk] = unpacker.layout
    assert chunk.nbytes == len(data)
    return {name: tensor.tolist() for name, tensor in unpacker.unpack(data, chunk.pieces)}


net = sent["delta_net"]
convolution, state = MambaStateShapeCalculator.gated_delta_net_state_shape(
    1, net["key_heads"], net["value_heads"], net["key_dim"], net["value_dim"], net["taps"]
)
state_bytes = 2 * math.prod(convolution) + 4 * math.prod(state)  # in bf16, and in the fp32 that config.json asks for
hybrid = servers[3]
read = {
    "hybrid": [hybrid.language_model_only, hybrid.gpu_memory_utilization, hybrid.max_num_seqs, state_bytes],
    "servers": [[s.weight_transfer_config.backend, s.enable_sleep_mode, s.gpu_memory_utilization] for s in servers[:2]],
    "slots": [servers[2].max_lora_rank, servers[2].max_expert_lora_rank],
    "nccl_group": [group.rank_offset, group.world_size, group.packed],
    "by_nccl": unpack(nccl, group.packed_buffer_size_bytes),
    "by_ipc": unpack(ipc, ipc.chunk_capacity),
    "ipc_handles": [ipc.ipc_handles, ipc.last],
}
inspect.signature(nccl_common.trainer_init).bind({})
inspect.signature(PyNcclCommunicator.broadcast).bind("self", "tensor", src=0, stream=None)
inspect.signature(PyNcclCommunicator.destroy).bind("self")
Path(sys.argv[2]).write_text(json.dumps(read))
