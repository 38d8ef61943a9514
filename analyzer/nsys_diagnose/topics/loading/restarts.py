"""A loader's worker processes are started anew for each epoch, and the first batches have to be waited for."""

from nsys_diagnose import catalogue
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.model.causes import Reason

TITLE = "Keep the loader's workers alive between epochs"
ACTION = (
    "The thread starts or reaps processes during these gaps, as a `DataLoader` does for each epoch: give it "
    "`persistent_workers=True`. More workers would take longer to start."
)


def restart_share(run: Needs, cost: TimeCost, *reasons: Reason) -> float:
    """The share of the time for `reasons` that lies in gaps in which the thread forks, or waits for a child."""
    if run.program.framework.name != "PyTorch" or not run.activity.has_loader:
        return 0
    forks = catalogue.named(run.timeline.host.os_calls, "name", catalogue.CHILD_PROCESS_CALL)
    return run.evidence.share_around(cost, forks, *reasons)
