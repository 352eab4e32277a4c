"""The routes of jobs and models."""

from app.api import event_routes, job_routes, model_routes, submit_routes

ROUTERS = (submit_routes.router, job_routes.router, event_routes.router, model_routes.router)
