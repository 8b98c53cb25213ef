"""Shows that a parallel run computes what one process would."""

from hyper_parallel.verification.api import verify
from hyper_parallel.verification.audit import AuditError, FirstStepAudit
from hyper_parallel.verification.report import VerificationError, VerificationReport

__all__ = ["AuditError", "FirstStepAudit", "VerificationError", "VerificationReport", "verify"]
