"""Spell a text token by token, also where a token is only a part of a character."""

import codecs
import re
from collections.abc import Sequence

from tokenizers.pre_tokenizers import ByteLevel

from guidekit.models.codec import MASK, Codec
from guidekit.tracing.records import Kind, Token

MASK_SIGN, END_SIGN = "░", "∎"
_BROKEN = "\ufffd"
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece names a byte


class Speller:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._byte_of = _byte_level_alphabet()

    def name(self, token: int) -> str:
        """The token by itself. A part of a character is written as bytes, as in \\xc3."""
        if token == MASK:
            return MASK_SIGN
        return self._bytes(token).decode(errors="backslashreplace")

    def spell(
        self, tokens: Sequence[int], free: Sequence[bool], sure: Sequence[bool]
    ) -> list[Token]:
        """A character goes to the token that completes it."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        spelt, ended = [], False
        for place, token in enumerate(tokens):
            ended = ended or token in self._codec.end_tokens
            run_ends = place + 1 == len(tokens) or tokens[place + 1] == MASK
            if token == MASK:
                text = " " + MASK_SIGN
            elif token in self._codec.end_tokens:
                text = END_SIGN
            else:
                text = decoder.decode(self._bytes(token), final=run_ends)
            kind = _kind(token, free[place], sure[place], ended)
            spelt.append(Token(text, self.name(token), kind))
        return spelt

    def _bytes(self, token: int) -> bytes:
        pieces = self._codec.pieces
        if token >= len(pieces):  # a network may have spare rows
            return f"<{token}>".encode()
        if pieces[token] and _BROKEN not in pieces[token]:
            return pieces[token].encode()

        stored: str = self._codec.tokenizer.id_to_token(token) or f"<{token}>"
        if one_byte := _ONE_BYTE.fullmatch(stored):
            return bytes.fromhex(one_byte[1])
        if all(character in self._byte_of for character in stored):
            return bytes(self._byte_of[character] for character in stored)
        return stored.encode()


def _kind(token: int, free: bool, sure: bool, ended: bool) -> Kind:
    if token == MASK:
        return "mask"
    if ended:
        return "end"
    if not free:
        return "given"
    return "written" if sure else "guess"


def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte stands for itself. The others, in order, take the characters above 255."""
    alphabet = sorted(ByteLevel.alphabet())
    themselves = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = [byte for byte in range(256) if chr(byte) not in themselves]
    return themselves | dict(zip(alphabet[len(themselves) :], others, strict=True))
