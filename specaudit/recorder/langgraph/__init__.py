"""The tap on LangGraph and LangChain: graph runs, nodes, tool calls and the Store."""
