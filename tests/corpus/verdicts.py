"""Running a checker on a case."""

import torch

import gradproof as gp

CHECKERS = ("check", "explore", "prove", "gradcheck", "gradcheck-fast")


def result_of(layer, *args, checker="check", **options):
    """The `Result`, whatever its verdict."""
    try:
        return getattr(gp, checker)(layer, *args, **options)
    except (gp.GradientError, gp.Inconclusive) as error:
        return error.result


def verdict(case, seed=0, checker="check"):
    """One of "pass", "fail", "inconclusive" and "crash"."""
    torch.manual_seed(seed)
    args = case.args()
    try:
        if checker.startswith("gradcheck"):
            checks = (torch.autograd.gradcheck, torch.autograd.gradgradcheck)[: case.order]
            options = {"raise_exception": False, "fast_mode": checker.endswith("fast")}
            return "pass" if all(check(case.fn, args, **options) for check in checks) else "fail"
        options = {"against": case.against, "order": case.order, "seed": seed, **case.options}
        options |= {"shapes": case.shapes} if checker in ("explore", "prove") else {}
        return result_of(case.fn, *args, checker=checker, **options).verdict
    except Exception:
        return "crash"
