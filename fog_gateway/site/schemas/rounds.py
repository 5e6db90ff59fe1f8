"""The models of a committed round."""

from typing import Literal, Self

from pydantic import Field

from fog_gateway.site.schemas.base import ApiSchema, NextCursor

_EXCLUSION_EXPLANATIONS = {
    "harms-parent": "The update made the current model worse on the validation set. A wrong label can cause that.",
    "harms-merge": "The update made the merge of the other updates worse on the validation set.",
    "impossible-profile": "The update's feature counts could not have come from real rows.",
}


class Score(ApiSchema):
    site: str
    accuracy: float | None = Field(description="On the validation set. Null if the site had no update.")
    agents: int
    status: Literal["merged", "excluded", "none"] = Field(
        default="none", description="`excluded` if the site had updates, and all of them failed the validation screen."
    )


class Exclusion(ApiSchema):
    site: str
    agent: str | None = Field(default=None, description="Null if the site's entire input was excluded.")
    reason: str
    explanation: str = Field(default="", description="`reason` as a sentence.")


class Round(ApiSchema):
    """A committed round. Gateways are identified by site name, or by address if unknown. The owner is `owner`."""

    round: int
    epoch: int
    time: float = Field(description="When this gateway recorded it.")
    kind: Literal["merged", "held", "published"]
    leader: str
    signers: list[str]
    scores: list[Score] = Field(default=[])
    exclusions: list[Exclusion] = Field(default=[])
    cid: str
    manifest: str
    transaction: str | None = None
    gas: int | None = None
    validation_accuracy: float = Field(description="In a held round, that of the refused candidate.")
    reason: str | None = Field(default=None, description="Why the round was held.")

    def list_merged_sites(self) -> list[str]:
        """Return the sites that had an update which passed the screen."""
        excluded_sites = {exclusion.site for exclusion in self.exclusions if exclusion.agent is None}
        return [score.site for score in self.scores if score.accuracy is not None and score.site not in excluded_sites]

    def add_explanations(self) -> Self:
        """Return a copy with the derived fields, which rounds recorded by an earlier release lack."""
        statuses = dict.fromkeys((exclusion.site for exclusion in self.exclusions), "excluded")
        statuses |= dict.fromkeys(self.list_merged_sites(), "merged")
        scores = [score.model_copy(update={"status": statuses.get(score.site, "none")}) for score in self.scores]
        exclusions = [
            item.model_copy(update={"explanation": _EXCLUSION_EXPLANATIONS.get(item.reason, item.reason)})
            for item in self.exclusions
        ]
        return self.model_copy(update={"scores": scores, "exclusions": exclusions, "reason": self.describe_hold()})

    def describe_hold(self) -> str | None:
        if self.kind != "held":
            return None
        if sites := self.list_merged_sites():
            return f"The updates of {', '.join(sites)} lowered the validation accuracy too far below the best so far."
        if senders := [f"{item.agent} at {item.site}" if item.agent else item.site for item in self.exclusions]:
            return f"Every update failed the validation screen. Check the labels of {', '.join(senders)}."
        return "No site sent an update."


class Rounds(ApiSchema):
    items: list[Round]
    next: NextCursor
