"""The JSON reports, as the API documents them. Keys may be added, and are never removed or renamed."""

from pydantic import BaseModel


class AllocationReport(BaseModel):
    format_version: int


class PerformanceReport(BaseModel):
    format_version: int


class VerificationReport(BaseModel):
    format_version: int


REPORT_MODELS: dict[str, type[BaseModel]] = {
    "allocation.json": AllocationReport,
    "performance.json": PerformanceReport,
    "verification.json": VerificationReport,
}
