"""Trains one network in PyTorch, and prints its speed as JSON. The job is JSON too.

The data is a tensor on the device, there is no validation, and warm-up and compiling are not timed.
"""

import json
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
import torch_networks as networks


class Muon(torch.optim.Optimizer):
    """With three iterations, on flattened convolution kernels, as ours."""

    def __init__(self, kernels, lr, weight_decay):
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})
        self.traces = [torch.zeros_like(kernel) for kernel in kernels]

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        kernels = group["params"]
        gradients = [kernel.grad for kernel in kernels]
        self.update_kernels(kernels, gradients, self.traces, group["lr"], group["weight_decay"])

    @staticmethod
    def update_kernels(kernels, gradients, traces, lr, weight_decay):
        for kernel, gradient, trace in zip(kernels, gradients, traces, strict=True):
            x = (gradient + 0.9 * trace.mul_(0.9).add_(gradient)).flatten(1)
            x = x / (x.norm() + 1e-12)
            gram, product = x @ x.T, None
            for index in range(3):
                factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                factor.diagonal().add_(3.4445)
                product = factor if product is None else factor @ product
                gram = factor @ gram @ factor if index < 2 else None
            x = product @ x
            kernel.mul_(1 - lr * weight_decay).add_(x.view(kernel.shape), alpha=-lr)


def create_network(name, config):
    if name == "resnet":
        return networks.load_pretrained_resnet()
    options = {key: value for key, value in config["model"].items() if key != "name"}
    if name in ("fast", "best"):
        return networks.SignNet(size=config["input"]["size"], **options)
    return getattr(networks, f"create_{name}")(**options)


def create_optimizers(network, config, **options):
    rate, decay = config["rate"], config["weight_decay"]
    if config["name"] != "muon":
        optimizer_class = torch.optim.Adam if config["name"] == "adam" else torch.optim.AdamW
        return [optimizer_class(network.parameters(), rate, weight_decay=decay, **options)]
    kernels = [p for p in network.parameters() if p.ndim == 4]
    others = [p for p in network.parameters() if p.ndim != 4]
    return [Muon(kernels, config["muon_rate"], decay), torch.optim.AdamW(others, rate, **options)]


def capture_cuda_graph(train_step, indices):
    """Returns a function that replays the whole step, optimizer included, as one CUDA graph."""
    static_indices, stream, graph = indices.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            train_step(static_indices)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        loss = train_step(static_indices)

    def replay_step(indices):
        static_indices.copy_(indices)
        graph.replay()
        return loss

    return replay_step


def main(job):
    name, config, mode, device = job["name"], job["config"], job["mode"], job.get("device", "cpu")
    torch.manual_seed(job.get("seed", 0))
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True
    layout = torch.channels_last if "channels-last" in mode else torch.contiguous_format
    network = create_network(name, config).to(device, memory_format=layout)
    optimizers = create_optimizers(
        network, config["optimizer"], fused=True, capturable="graph" in mode
    )
    data = {key: torch.from_numpy(array).to(device) for key, array in np.load(job["data"]).items()}
    images = data["images"].permute(0, 3, 1, 2).contiguous(memory_format=layout)
    labels, batch_size = data["labels"].long(), config["train"]["batch_size"]
    mirror_map, smoothing = data["mirror_map"], config["train"]["label_smoothing"]

    def compute_loss(indices):
        x, y = images[indices].float(), labels[indices]
        if name in ("fast", "best"):
            crop = config["input"]["size"], config["input"]["zooms"][0]
            x, y = networks.augment_batch(x, y, mirror_map, config["augment"]["pose"], *crop)
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in mode, cache_enabled=False):
            return F.cross_entropy(network(x), y, label_smoothing=smoothing)

    if "compile" in mode:
        compute_loss = torch.compile(compute_loss)
        Muon.update_kernels = staticmethod(torch.compile(Muon.update_kernels))

    def train_step(indices):
        network.zero_grad()
        loss = compute_loss(indices)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    step_count = job["steps"]
    epochs = [
        torch.randperm(len(labels)) for _ in range(1 + step_count * batch_size // len(labels))
    ]
    batches = torch.cat(epochs)[: step_count * batch_size].view(step_count, batch_size).to(device)
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], step_count)
        for optimizer in optimizers
        if name == "resnet"
    ]
    if "graph" in mode:
        train_step = capture_cuda_graph(train_step, batches[0])
    for indices in batches[:5]:
        train_step(indices).item()
    start_time = time.perf_counter()
    for indices in batches:
        loss = train_step(indices)
        for schedule in schedules:
            schedule.step()
    result = {"loss": loss.item(), "seconds": time.perf_counter() - start_time}
    result["images_per_second"] = step_count * batch_size / result["seconds"]

    if "save" in job:
        torch.save(network.eval().state_dict(), job["save"])
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled="bf16" in mode):
            test_batches = data["test_images"].permute(0, 3, 1, 2).split(256)
            predictions = torch.cat([network.eval()(x.float()).argmax(1) for x in test_batches])
        result["accuracy"] = (predictions == data["test_labels"]).float().mean().item()
    print(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
