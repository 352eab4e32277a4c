"""The routes of jobs and models."""

from app.api import job_routes

ROUTERS = (job_routes.router,)
