"""What each node computes and touches: one short rule for each family of operators."""

from roofline.work import attention, contraction, movement, vector  # noqa: F401 (they register their rules)
