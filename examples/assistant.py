"""Answers a spoken question from a folder of documents, offline. It needs only Python's standard library.

    tvmstack build openai/whisper-base -o speech
    tvmstack build sentence-transformers/all-MiniLM-L6-v2 -o embedder
    tvmstack build cross-encoder/ms-marco-MiniLM-L6-v2 -o reranker
    tvmstack build HuggingFaceTB/SmolLM2-135M-Instruct -o chat
    tvmstack bundle speech embedder reranker chat -o assistant

Then, on a machine with no network:

    assistant/tvmstack serve &
    python3 assistant.py question.m4a documents/

No request names a model, so each goes to the one that serves its path. A larger chat model answers better.
"""

import argparse
import json
import os
import sys
import textwrap
import urllib.error
import urllib.request
import uuid
from pathlib import Path

PASSAGE = 600  # characters, which with a question fit both encoders
BATCH, SHORTLIST, SOURCES = 64, 20, 3  # passages that are embedded at once, reranked, and read
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # nothing goes through a proxy


def post(url, body, kind="application/json"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": kind, "Authorization": f"Bearer {os.environ.get('TVMSTACK_API_KEY', 'none')}"}
    try:
        with OPENER.open(urllib.request.Request(url, data, headers)) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} refused the request: {error.read().decode(errors='replace')!r}")
    except OSError as error:
        sys.exit(f"Cannot reach {url}: {error}. Start the bundle's `tvmstack serve` first.")


def transcribe(url, sound):
    mark = uuid.uuid4().hex
    head = f'--{mark}\r\nContent-Disposition: form-data; name="file"; filename="question"\r\n\r\n'
    form = head.encode() + sound + f"\r\n--{mark}--\r\n".encode()
    return post(f"{url}/v1/audio/transcriptions", form, f"multipart/form-data; boundary={mark}")["text"]


def read_passages(folder):
    """Pairs of a file's name and a piece of one of its paragraphs."""
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            try:
                paragraphs = path.read_text("utf-8-sig").split("\n\n")
            except (OSError, UnicodeError) as error:
                sys.exit(f"Cannot read {path} as UTF-8 text: {error}.")
            pieces = (piece for paragraph in paragraphs for piece in textwrap.wrap(paragraph, PASSAGE))
            yield from ((str(path.relative_to(folder)), piece) for piece in pieces)


def search(url, question, passages):
    """The embedder draws up a shortlist, and the reranker chooses from it."""
    texts, vectors = [question, *(text for _, text in passages)], []
    for start in range(0, len(texts), BATCH):
        batch = {"input": texts[start : start + BATCH], "truncate_prompt_tokens": -1}
        vectors += [item["embedding"] for item in post(f"{url}/v1/embeddings", batch)["data"]]
    closeness = [sum(a * b for a, b in zip(vectors[0], vector, strict=True)) for vector in vectors[1:]]
    shortlist = [
        passage for _, passage in sorted(zip(closeness, passages, strict=True), reverse=True)[:SHORTLIST]
    ]
    ranking = {"query": question, "documents": [text for _, text in shortlist], "top_n": SOURCES}
    return [shortlist[result["index"]] for result in post(f"{url}/v1/rerank", ranking)["results"]]


def answer(url, question, sources):
    notes = "\n\n".join(text for _, text in sources)
    prompt = f"Notes:\n\n{notes}\n\nAnswer in one or two sentences, using only the notes. {question}"
    chat = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 200}
    return post(f"{url}/v1/chat/completions", chat)["choices"][0]["message"]["content"]


def show(label, text):
    """A document or a model may hold a terminal's control characters."""
    print(label, "".join(character if character.isprintable() else " " for character in text), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", type=argparse.FileType("rb"), help="a sound file")
    parser.add_argument("documents", type=Path, help="a folder of .txt and .md files")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    if not (passages := list(read_passages(arguments.documents))):
        sys.exit(f"{arguments.documents} has no text in a .txt or .md file.")
    with arguments.question as file:
        question = transcribe(arguments.url, file.read())
    if not question:
        sys.exit("No speech was found in the recording.")
    show("Question:", question)
    sources = search(arguments.url, question, passages)
    show("Answer:", answer(arguments.url, question, sources))
    show("Sources:", ", ".join(dict.fromkeys(name for name, _ in sources)))


if __name__ == "__main__":
    main()
