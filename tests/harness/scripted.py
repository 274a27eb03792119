"""A chat model that follows a script."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Scripted(BaseChatModel):
    """`scripts` has the turns for each first user message. A turn is text, or a list of calls."""

    scripts: dict

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        task = next(message.text for message in messages if message.type == "human")
        number = sum(message.type == "ai" for message in messages)
        turn = [*self.scripts[task], "Done."][number]
        if isinstance(turn, str):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(turn))])
        calls = [{"id": f"call-{number}-{index}", **call} for index, call in enumerate(turn)]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


def call(name, /, **args):
    """A turn of one call. Add turns together for parallel calls."""
    return [{"name": name, "args": args}]


def tool_results(state):
    return [message.text for message in state["messages"] if isinstance(message, ToolMessage)]
