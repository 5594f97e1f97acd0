"""Durable jobs in an SQLite file, and the workers that run them."""

from dataflow.worker.jobs import Job, JobError, QueueError, ResultOf
from dataflow.worker.queue import JobQueue

__all__ = ["Job", "JobError", "JobQueue", "QueueError", "ResultOf"]
