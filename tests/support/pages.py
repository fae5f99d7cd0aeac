"""Parses a report's HTML into its tags, text, table rows and charts."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.rows, self.charts = [], set(), "", [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.attributes |= attributes.keys()
        if tag == "tr":
            self.rows.append([])
        elif tag == "svg":
            self._paths = self.charts.setdefault(attributes.get("aria-label"), [])
        elif tag == "path":
            self._paths.append((attributes["class"], attributes["d"]))

    def handle_data(self, data):
        self.text += data
        if self.tags and self.tags[-1] in ("td", "th", "path") and self.rows:
            self.rows[-1].append(data)

    def paths(self, title, kind):
        return [path for path_kind, path in self.charts[title] if path_kind == kind]
