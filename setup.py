"""Hand the requirements and keywords in settings.ini to setuptools."""

from configparser import ConfigParser

from setuptools import setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
testing = settings["test_requirements"].split()

setup(
    keywords=settings["keywords"].split(),
    install_requires=settings["requirements"].split(),
    extras_require={
        "test": testing,
        "kernels": (kernels := settings["kernels_requirements"].split()),
        "dev": testing + kernels + settings["dev_requirements"].split(),
        "transformers": settings["transformers_requirements"].split(),
        "lightning": settings["lightning_requirements"].split(),
    },
)
