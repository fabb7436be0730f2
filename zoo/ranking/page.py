"""A card as one page that needs no other file."""

import base64
from importlib import resources

import jinja2

from zoo.ranking import figures, suite
from zoo.ranking.card import Card, heading, summary
from zoo.style import render


def page(card: Card) -> str:
    document = card.to_json()
    drawn = {"Places": figures.standings(card.references, card.quick, card.label, card.results)}
    drawn |= {"Lengths": figures.lengths(card.curves), "Rates": figures.rates(card.results)}
    source = resources.files("zoo.ranking").joinpath("card.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        card=document,
        heading=heading(document),
        table=summary(document),
        about={skill.name: skill.about for skill in suite.SKILLS},
        figures={name: render(figure) for name, figure in drawn.items()},
        readings=card.readings,
        encode=lambda image: base64.b64encode(image).decode(),
    )
