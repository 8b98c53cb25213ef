"""Shows that a parallel run computes what one process would."""

from hyper_parallel.verification.audit import AuditError, FirstStepAudit

__all__ = ["AuditError", "FirstStepAudit"]
