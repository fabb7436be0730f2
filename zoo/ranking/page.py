"""A card as one page that needs no other file."""

from zoo.ranking import figures, suite
from zoo.ranking.card import Card, heading, summary
from zoo.report.style import render
from zoo.report.writing import encode, template


def page(card: Card) -> str:
    document = card.to_json()
    drawn = {"Places": figures.standings(card.references, card.quick, card.label, card.results)}
    drawn |= {"Lengths": figures.lengths(card.curves), "Rates": figures.rates(card.results)}
    return template("ranking/card.html").render(
        title=card.label,
        card=document,
        heading=heading(document),
        table=summary(document),
        about={skill.name: skill.about for skill in suite.SKILLS},
        figures={name: render(figure) for name, figure in drawn.items()},
        readings=card.readings,
        encode=encode,
    )
