"""The ids of a run, its nodes and its messages. Flower draws them at random, and these repeat."""

import time

from flwr.app import Error, Message, Metadata, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity

from auxfed.config.flower import MAX_CLIENTS
from auxfed.flower.wire import Task

RUN = 1


def node_of(client: int) -> int:
    """Returns a client's node id, which ends in its `partition-id`."""
    return MAX_CLIENTS + client


def client_of(node: int) -> int:
    return node - MAX_CLIENTS


def enter_run() -> None:
    """Sets the ids without which this process can't make a `Message`."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN, SUPERLINK_NODE_ID


def message(task: Task) -> Message:
    """Returns the message that the task's client receives."""
    metadata = _metadata(task, task.name, "", SUPERLINK_NODE_ID, node_of(task.client))
    return Message(content=task.content.records(), metadata=metadata)  # type: ignore[call-overload, no-any-return]


def reply(task: Task, answer: RecordDict | Error) -> Message:
    """Returns the reply that the server receives."""
    node = node_of(task.client)
    metadata = _metadata(task, f"{task.name}-reply", task.name, node, SUPERLINK_NODE_ID)
    return Message(answer, metadata=metadata)  # type: ignore[call-overload, no-any-return]


def _metadata(task: Task, name: str, replies_to: str, source: int, destination: int) -> Metadata:
    return Metadata(
        run_id=RUN,
        message_id=name,
        src_node_id=source,
        dst_node_id=destination,
        reply_to_message_id=replies_to,
        group_id=task.group,
        created_at=time.time(),
        ttl=task.ttl,
        message_type=task.kind,
    )
