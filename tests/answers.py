"""Drives a runner by hand, and says what the model's own forward pass makes of its answers."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from anymoe.models.generate.cuda_graph import NoGraph
from anymoe.models.generate.job import Answer, Token


def finish(runner, jobs, before_step=lambda step, answers: None):
    """An answer for each job, with its `made` tokens and its `error`."""
    answers = [Answer(job) for job in jobs]
    for answer in answers:
        answer.made = []
        runner.add(answer)
    for step in range(10_000):
        if not runner.busy:
            assert all(hasattr(answer, "error") for answer in answers)
            return answers
        before_step(step, answers)
        for answer, item in runner.step():
            assert not hasattr(answer, "error"), "an event after the last"
            answer.made.append(item) if isinstance(item, Token) else setattr(answer, "error", item)
    raise AssertionError("it never ends")


@torch.no_grad()
def assert_own_logprobs(model, answer, tolerance=2e-4):
    """Of each token that it has reported and of the best ones. So the job must have asked for them."""
    assert answer.error is None
    job, ids = answer.job, torch.tensor([answer.tokens], device=model.device)
    first = 1 if job.score_prompt else len(job.prompt)
    assert [token.id for token in answer.made] == answer.tokens[first:]
    own = model(ids, use_cache=False).logits[0, first - 1 : -1].float().log_softmax(1)
    expected = torch.cat([own.gather(1, ids[0, first:, None]), own.topk(job.logprobs).values], 1).cpu()
    got = torch.tensor([[token.logprob, *(value for _, value in token.best)] for token in answer.made])
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


def trace(function, device, check, pool=None):
    """Stands for a CUDA graph: it too holds only tensor operations, with all Python state frozen."""
    function()
    try:
        graph = make_fx(lambda: function())()
    except RuntimeError as error:
        if "value out of a tracing tensor" not in str(error):
            raise
        raise NoGraph("the model needs the host at every token") from error
    assert not [node for node in graph.graph.nodes if "lift_fresh" in str(node.target)], "a copy from the host"
    return graph
