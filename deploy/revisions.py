"""Follows --revision and --draft-revision in one place, so that all that reads a model's files needs only `model`."""

from dataclasses import replace

from twostroke.checkpoint.hub import commit_of, resolve
from twostroke.cluster.settings import Settings


def with_commits(settings: Settings) -> Settings:
    """A branch or a tag becomes its commit, so that every host and every later worker gets the same files."""

    def commit(name: str, revision: str | None) -> str | None:
        return revision and commit_of(resolve(name, weights=False, revision=revision))

    return replace(
        settings,
        revision=commit(settings.model, settings.revision),
        draft_revision=commit(settings.draft, settings.draft_revision),
    )


def with_folders(settings: Settings, *, weights: bool, draft: bool = True) -> Settings:
    """A name with a revision becomes that snapshot's folder on this host. The names in the API stay."""
    weights = weights and settings.load_format != "dummy"
    if settings.revision:
        folder = resolve(settings.model, weights=weights, revision=settings.revision)
        settings = replace(settings, model=str(folder), revision=None, served_model_name=settings.model_names)
    if settings.draft_revision and draft:
        folder = resolve(settings.draft, weights=weights, revision=settings.draft_revision)
        settings = replace(settings, draft=str(folder), draft_revision=None)
    return settings
