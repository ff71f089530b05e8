"""The words that spaCy's English does not cut by its usual rules. "|" marks each cut."""

import itertools
import string
from collections.abc import Iterator

# Each of the first words takes each of the endings, also with a capital or with no apostrophe.
_CONTRACTIONS = [
    ("i you he she it we they", "'d 'd|'ve 'll 'll|'ve"),
    ("how that there these this those what when where who why", "'d 'd|'ve 'll 'll|'ve"),
    ("he she it how that there this what when where who why", "'s"),
    ("you we they how there these those what when where who why", "'re 've"),
    ("i", "'m 'm|a 've"),
    ("ca could did do does had may might must need ought sha should wo would", "n't n't|'ve"),
    ("ai are dare has have is was were", "n't"),
    ("could might must not should would", "'ve"),
]
_NO_CONTRACTIONS = {"hell", "ill", "its", "shed", "shell", "well", "were", "whore"}
_INFORMAL = """
    can|not gon|na got|ta let|'s c'm|on how|'d|'y ma'am o'clock
    doin' goin' havin' lovin' nothin' nuthin' ol' somethin'
"""
_CLIPPED = "y'|all y|all 'bout 'cause 'Cause 'cos 'coz 'cuz 'd 'em 'll 'nuff 're 's 'S ‘s ‘S ''"
_ABBREVIATIONS = """
    Adm Dr Gen Gov Jr Messrs Mr Mrs Ms Mt Ph.D Prof Rep Rev Sen St Bros Co co Corp Inc Ltd
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec a.m p.m e.g E.g E.G i.e I.e I.E vs v.s
    Ak Ala Ariz Ark Calif Colo Conn D.C Del Fla Ga Ia Id Ill Ind Kan Kans Ky La Mass Md Mich Minn
    Miss Mo Mont N.C N.D N.H N.J N.M N.Y Neb Nebr Nev Okla Ore Pa S.C Tenn Va Wash Wis
"""
_MOUTHS = ") )) ))) ( (( ((( ] } > / | * 0 3 D O o P p X x"  # after ":" or ":-"
_FACES = """
    ;) ;-) ;D ;-D =) =( =] =[ =/ =| =3 =D 8) 8-) 8-D :1 :') :'( :() :o) >:( (: (-: (; (= ): [: [=
    ]= <3 <33 <333 </3 ^_^ ^__^ -_- -__- ._. ;_; >.< >.> <.< @_@ o.O O.o
"""
_OTHERS = r"and/or w/o C++ <space> \")"

# A unit is cut off a number.
UNITS = """
    nm µm mm cm dm m km in ft yd ha mm² cm² dm² m² km² mm³ cm³ dm³ m³ km³ µg mg g kg t lb oz
    m/s km/h kmh mph Pa hPa mbar K M G T kb KB mb MB gb GB tb TB % + US$ C$ A$
"""


def special_cases() -> Iterator[list[str]]:
    """Yield each special case as the words that it is cut into."""
    for case in _with_cuts():
        yield case.split("|")
        yield case.replace("'", "’").split("|")
    whole = [f"{each}." for each in [*_ABBREVIATIONS.split(), *string.ascii_lowercase, *"äöü"]]
    whole += [eyes + mouth for eyes in (":", ":-") for mouth in _MOUTHS.split()]
    for word in [*whole, *_FACES.split(), *_OTHERS.split()]:
        yield [word]


def _with_cuts() -> Iterator[str]:
    uncapitalized = _INFORMAL.split()
    for firsts, endings in _CONTRACTIONS:
        for first, ending in itertools.product(firsts.split(), endings.split()):
            uncapitalized.append(f"{first}|{ending}")
            bare = ending.replace("'", "")
            if first + bare not in _NO_CONTRACTIONS:
                uncapitalized.append(f"{first}|{bare}")
    yield from uncapitalized
    yield from map(str.capitalize, uncapitalized)
    yield from _CLIPPED.split()
    yield from (f"{hour}|{half}" for hour in range(1, 13) for half in ("am", "a.m.", "pm", "p.m."))
    yield from (f"°|{scale}|." for scale in "CFKcfk")
