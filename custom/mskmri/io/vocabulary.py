"""The words in DICOM headers: Siemens, GE, Philips, Canon, Fujifilm (Hitachi) and Esaote, in the languages of Europe.

An entry is a word or a phrase, in lower case and without accents. `*` stands for any further letters or digits.
A few have a regular expression's `$` or look-around.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cache, lru_cache


class Role(StrEnum):
    """What a series is, if it is no ordinary image. The value completes "the series is ..."."""

    LOCALISER = "a localiser"
    REFORMAT = "a reformat"
    PROJECTION = "a projection or subtraction"
    MAP = "a map"
    FAT = "a fat-only image"
    OPPOSED = "an opposed-phase image"
    PHASE = "a phase, real or imaginary image"
    ABER = "in the ABER position"


BODY_PARTS = {
    "knee": "*knee*, knie*, genou*, rodilla*, ginocchi*, joelho*, kolan*, kolen*, kna, knaled*, knae*, kne, "
    "polvi, polven, terd*, genunchi*, gonato*, γονατ*, колен*, diz, "
    "menisc*, menisk*, patell*, acl, vkb, lca, cruciate, kreuzband*",
    "shoulder": "*shoulder*, плеч*, shldr, schulter*, epaule*, hombro*, spalla, spalle, ombro*, schouder*, bark, "
    "barku, barkow*, ramen*, axel, axelled*, skulder*, olkapa*, vall, umar, omuz, rotator*, supraspin*, glenohum*",
    "hip": "hip, hips, aahip*, hufte*, huefte*, huft*, hueft*, hanche*, cadera*, anca, anche, quadril, heup*, biodr*, "
    "hoft*, lonk*, kycel*",
    "ankle": "ankle*, sprunggelenk*, osg, cheville*, tobillo*, cavigli*, tornozelo*, enkel, fotled*, ankel*, skokow*, "
    "nilk*, achill*",
    "foot": "foot, feet, forefoot, hindfoot, midfoot, fuss, vorfuss, pied, pieds, pie, piede, voet, stopa, stopy, "
    "fot, toe*",
    "elbow": "elbow*, ellbogen*, ellenbogen*, coude*, codo*, gomit*, cotovelo*, elleboog*, lokie*, lokci*, armbag*, "
    "albue*",
    "wrist": "wrist*, handgelenk*, poignet*, muneca*, polso, polsi, punho*, pols, nadgarst*, handled*, ranne",
    "hand": "hand, hands, mano, mao, finger*, thumb*, daumen, doigt*, dedo*, dito, vinger*",
    "leg": "thigh*, calf, femur, lower leg, tib fib, oberschenkel*, unterschenkel*, cuisse*, muslo*, coscia, coxa",
    "arm": "humerus, forearm*, upper arm, oberarm*, unterarm*, avant bras, antebrazo*, avambraccio",
    "whole body": "wholebody, whole body, ganzkorper*, corps entier",
    "brain": "brain*, head, aahead*, skull, cranium, orbit*, pituitary, iac, kopf, hirn*, gehirn*, schadel*, "
    "schaedel*, cerebr*, cerveau, crane, craneo, cranio, encefal*, encephal*, hersen*, schedel, glowa, glowy, mozg*, "
    "hjarna, hjerne*, головн*, мозг*, εγκεφαλ*",
    "neck": "neck, headneck, hals, cou, cuello, collo, pescoco, tmj",
    "spine": "*spine, spinal, lumbar, lumbal*, lombar*, lombaire, cervical*, hws, bws, lws, *wirbels*, rachis, "
    "rachide, columna, coluna, colonna, wervelkolom, lwk, cwk, kregoslup*, landrygg*, sacroiliac, "
    "sijoint, sacrum, coccyx, позвоноч*",
    "chest": "chest, thorax, torax, torace, heart, cardiac, herz, coeur, corazon, cuore",
    "breast": "breast*, mamma*, sein, seins, mama, mamas, borst",
    "abdomen": "abdom*, addome, liver, leber, foie, higado, fegato, kidney*, niere*, pancrea*, mrcp, oberbauch",
    "pelvis": "pelvi*, becken, bassin, bacino, bacia, bekken, miednic*, prostat*, rectum, uterus",
}
SIDES = {
    "left": "left, lt, lft, l, links, linke*, gauche, izq*, izda, izdo, sinistr*, sx, esq*, lewy, lewe*, lewa, "
    "vanster, venstre, vasen, vasemman, levy, leve, stang*, лев*, lknee, ltknee, lshoulder, ltshoulder, "
    "kna* sin, kne sin, axel* sin, skulder* sin, genu* sin, ginocchio sin, spalla sin",  # in Spanish, sin is "without"
    "right": "right, rt, rgt, r, rechts, rechte*, droit*, derech*, dcha, dcho, destr*, direit*, praw*, hoger, hojre, "
    "hoyre, oikea*, pravy, prave, drept, dreapta, прав*, rknee, rtknee, rshoulder, rtshoulder",
}
# These mean other things too, so they count only at the end of a text or beside the joint's name.
SHORT_SIDES = {"left": "li, g, gche, sn, iz, e$", "right": "re, d, dt, dte, dx, der, dir"}
NEITHER_SIDE_NOR_PART = (
    "r o, l(?= spine), l s, l r, r l, de l, phase l, phase r, re scan*, re do, re check, re eval*, re exam*, "
    "re injur*, re rupt*, re tear*, humeral head, femoral head, fibular head, radial head, long head, "
    "femoral neck, humeral neck, head coil, neck coil, spine coil, head first, feet first, 2 d, 3 d, 2d, 3d"
)
PLANES = {
    "sagittal": "sag, sagit*, sagg*, psag, osag, parasag*, strzal*",
    "coronal": "cor, coro, coron*, pcor, ocor, paracor*, kor, koron*, frontal*, czol*",
}
AXIAL = "ax, axi*, tra, transv*"  # for the names of files. In DICOM, the geometry always tells this plane

WEIGHTINGS = {
    "t1": "t1",
    "t2": "t2",
    "pd": "pd*, *pd, *pdw, *pdfs, dp, dpw, dpfs, dpfat*, proton*, protonic*, protonique, iw, intermediate, rho",
}
STIR = "*stir*, tirm, fir"
FLAIR = "*flair*, dark fluid, darkfluid, fluid attenuated"
GRADIENT_ECHO = (
    "gre, gr, gradient*, eg, dess*, de3d, medic, me2d, me3d, merge, *ffe, fe, flash, fl2d, fl3d, vibe, *spgr, lava, "
    "thrive, ethrive, trufi*, fiesta*, ciss, mensa, cosmic, wats*, mpgr, sarge, rssg, sharc, t2 star, t2star, mprage"
)
DIFFUSION = "diff, diffusion*, difusion, dwi, edwi, dti, (?<!deep )resolve, ep2d, trace*"
SPIN_ECHO_3D = "3d, space, spc*, cube, vista, view, mvox, isofse"
FAT_SUPPRESSION = (
    "*fs, fs*, fat, *fatsat*, *spair, *spir, chess, proset, we, special, aspir, wet, paste, "
    "fettsat*, fettunterdr*, sat grasa, sat graisse, satgras*, sg, saturacion, saturazione, vetsuppr*"
)
# GE's fast spin echo starts like the abbreviation of fat suppression.
NO_FAT_SUPPRESSION = "fse*, fspgr, wfs, nfs, nofs, nonfs, nofatsat, nonfatsat"
NEGATIONS = "no, non, not, without, wo, w o, ohne, sans, sin, senza, sem, zonder, bez, utan, uden"
GADOLINIUM = "gd, gad, gado*, km, mdc, post gad*, postgad*, post contrast, postcontrast, ce, contraste, arthro*, artro*"
NO_AGENT = "none, no, nein, non, n a, na, 0, keine, kein, ohne, sans, sin, nativ*"

DIXON = "*dixon*, flex, ideal, fatsep, wfs, wfop, xbone, sped"
NO_DIXON_IMAGE = "fat sat*, fat sup*, fat sep*, t1 w, t2 w, w o, w contrast, flex coil, post op, pre op, image*, only"
# GE's descriptions start with one of these, and Siemens' end in one.
DIXON_IMAGES = {
    "water": "w, water, wasser, eau, agua, acqua",
    Role.FAT: "f, fat, fett, graisse, grasa, grasso",
    "in phase": "in, ip, inphase, in phase",
    Role.OPPOSED: "opp, op, out, outphase, out phase, out of phase, opposed phase",
}
ROLES = {
    Role.LOCALISER: "loc, locali*, lokali*, locator, *scout*, survey*, surview, scanogram*, topogram*, pilot, "
    "calibration, calib, asset cal*, pure cal*, refscan, ref scan, 3 plane*, 3plane*, three plane*, 3pl, 3 pl, "
    "triplan*, tri plan*, 3 plan, 3 plans, 3 planos, reperage, centratura, ubersicht, uebersicht, planning, planung",
    Role.MAP: "map, maps, *mapping, t2map, mapit, cartigram, adc, eadc, fat frac*, fatfrac*, karte",
    Role.PROJECTION: "mip, minip, sub, subtr*, soustr*, vrt, screen save*",
    Role.FAT: "fat only, fat image*, fatonly",
    Role.REFORMAT: "mpr, reformat*, rfmt",
    Role.ABER: "aber, abd ext rot*",
}
# Values of ImageType or FrameType, from the third on. An entry counts only as a whole value.
IMAGE_TYPES = {
    Role.LOCALISER: "localizer",
    Role.MAP: "*map, * map, * * map, fat fraction, ff, water fraction, adc, eadc, b0, b1, r2 star, t2 unspecified, "
    "parameter*",
    Role.PROJECTION: "mip, minip, maximum, projection image, pjn, collapse, sub, subtraction, screen save, "
    "volume render*",
    Role.PHASE: "p, phase, r, real, i, imaginary",
    Role.FAT: "f, fat",
    Role.OPPOSED: "op, opp phase, out phase, out of phase",
    Role.REFORMAT: "mpr, csa mpr, reformat*",
    "water": "w, water",
    "in phase": "ip, in phase",
}
DIAGNOSTIC_THOUGH_DERIVED = "mavric*, semac, o mar, omar, warp"
UNCORRECTED = "nd, orig"
# What tells the files of one study's series apart.
SERIES_WORDS = ", ".join(
    [
        *PLANES.values(),
        *WEIGHTINGS.values(),
        STIR,
        FLAIR,
        AXIAL,
        "w, c, fs, fatsat, tse, fse, pre, post, gd, ce",
    ]
)


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """Lower-case words without accents. `T2W` and `T2FS` become `t2 w` and `t2 fs`."""
    letters = unicodedata.normalize("NFKD", text.casefold().translate({0xF8: "o", 0xE6: "ae", 0x142: "l"}))
    letters = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return " ".join(re.findall(r"[a-z0-9]+|[а-яα-ω]+", re.sub(r"t[12](?!\d)", r" \g<0> ", letters)))


@cache
def pattern(entries: str) -> str:
    return "(?:" + "|".join(entry.strip().replace("*", r"\w*") for entry in entries.split(",")) + ")"


def says(text: str, entries: str, *, before: str = r"\b", after: str = r"\b") -> bool:
    """Whether `plain` text has one of the entries, between the expressions `before` and `after`."""
    return re.search(before + pattern(entries) + after, text) is not None


def without(text: str, entries: str, *, before: str = r"\b") -> str:
    return " ".join(re.sub(before + pattern(entries) + r"\b", " ", text).split())


def meanings(text: str, table: Mapping, **where: str) -> list:
    """The keys of `table` that the text names, in the table's order."""
    return [key for key, entries in table.items() if says(text, entries, **where)]


def image_kind(values: Sequence[str]) -> str | None:
    """The first key of `IMAGE_TYPES` that these values of an image type name."""
    named = {kind for value in values for kind in meanings(plain(value), IMAGE_TYPES, before="^", after="$")}
    return next((kind for kind in IMAGE_TYPES if kind in named), None)
