"""Reuse of computed results: in memory within a run (`memoisation`), and between runs (`disk`)."""

lazy from lusi_engine.cache.disk import TITLE_MEMBER, CacheDirectory
lazy from lusi_engine.cache.memoisation import call_memoised, compute_fingerprint, time_call

__all__ = ["TITLE_MEMBER", "CacheDirectory", "call_memoised", "compute_fingerprint", "time_call"]
