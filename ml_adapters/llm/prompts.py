"""Everyday prompts. They go to the suspect, so they hold nothing private, and are drawn afresh.

A prompt joins a task to a subject. Varied prompts move the model in more directions, and so tell
more than many of one kind.
"""

import random
from collections.abc import Iterator, Sequence

_REQUESTS = (
    "Tell me about {}.",
    "What do people get wrong about {}?",
    "Explain {} to a ten-year-old.",
    "Write a short story that involves {}.",
    "Give me five facts about {}.",
    "Can you write a poem on {}?",
    "Draft an email to a colleague about {}.",
    "How would you compare {} with {}?",
    "I have to give a talk on {}. Where do I start?",
    "Write a dialogue between two friends who disagree about {}.",
    "What is the history of {}?",
    "Make a quiz on {}, with answers.",
    "Suggest a weekend project on {}.",
    "Write a news item about {}.",
    "Write a Python script that keeps notes on {}.",
    "Is there any link between {} and {}?",
    "Summarise the debate over {} in one paragraph.",
    "Make up a maths problem about {} and solve it.",
    "Which books should I read on {}?",
    "Write an advert for a course on {}.",
)
_OPENINGS = (
    "The trouble with {} is",
    "Here is a guide to {}:",
    "Last year, {}",
    "My grandmother loved {}",
    "Few people know that {}",
    "A history of {}.",
    '"Forget {}," said',
    "Q: What about {}? A:",
    "Unlike {}, {}",
    "Researchers studying {}",
    "Dear editor, {}",
    "Ten tips on {}: 1.",
    "# Notes on {}\nimport",
    "In 1987, {}",
    "I never understood {} until",
    "Critics of {} argue",
    "Once upon a time, {}",
    "The cost of {} has",
    "Thanks to {}, we",
    "Today's lesson covers {} and",
)
_SUBJECTS = """
    accounting, acupuncture, air travel, algebra, ancient Egypt, antibiotics, archery, astronomy,
    ballet, banking, baseball, beekeeping, bird migration, black holes, board games, bread, bridges,
    Buddhism, camping, carpentry, cheese, chess, childcare, cinema, climate change, coffee, comics,
    composting, contract law, coral reefs, cricket, cryptography, cycling, databases, democracy,
    dentistry, deserts, diabetes, dinosaurs, dog training, dreams, earthquakes, elections,
    electric cars, evolution, farming, fashion, fishing, folk music, football, forests, friendship,
    gardening, genetics, geometry, glaciers, grammar, Greek myths, guitars, hiking, horses, hotels,
    housing, immigration, Indian food, inflation, insurance, Japan, jazz, job interviews,
    journalism, knitting, libraries, lighthouses, Linux, logic, magnets, maps, marketing, Mars,
    meditation, memory, Mexico, mining, mushrooms, Napoleon, Nigeria, nuclear power, nursing,
    nutrition, opera, painting, pensions, philosophy, photography, pirates, plastics, plumbing,
    poetry, pottery, prime numbers, probability, railways, recycling, remote work, rivers, robots,
    Rome, running, sailing, Shakespeare, sharks, sign language, sleep, social media, solar panels,
    spreadsheets, submarines, surgery, taxes, tea, teaching, tennis, the Arctic, the Cold War,
    the internet, the Moon, the Silk Road, theatre, trade unions, vaccines, video games, Vikings,
    volcanoes, weather, web design, weddings, whales, wine, yoga
"""


def requests(chooser: random.Random) -> Iterator[str]:
    """What a user might ask of an assistant, without end."""
    return _filled(_REQUESTS, chooser)


def openings(chooser: random.Random) -> Iterator[str]:
    """Texts that break off, for a model to continue, without end."""
    return _filled(_OPENINGS, chooser)


def _filled(forms: Sequence[str], chooser: random.Random) -> Iterator[str]:
    subjects = [subject.strip() for subject in _SUBJECTS.split(",")]
    while True:
        yield chooser.choice(forms).format(*chooser.sample(subjects, 2))
