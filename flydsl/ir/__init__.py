"""The tile IR: what a traced kernel is, before any thread exists. `flydsl.ir.ops` declares its ops."""

from flydsl.ir.graph import Block, Op, Type, Value
from flydsl.ir.program import Buffer, ChosenBuffer, Message, Options, Parameter, Program

__all__ = ["Block", "Buffer", "ChosenBuffer", "Message", "Op", "Options", "Parameter", "Program", "Type", "Value"]
