//! Draws every row that has a peer as a panel of bars, whoever wins it.

use super::proxy::Product;
use super::report::{Conditions, Entry, Report};
use super::results::{Metric, Series};
use crate::units::figure;

/// `None` if no row has anything to compare.
pub(super) fn draw(report: &Report) -> Option<String> {
    let panels: Vec<_> = report.rows.iter().filter_map(Panel::of).collect();
    if panels.is_empty() {
        return None;
    }

    let mut body = String::new();
    let mut y = 84.0;
    for pair in panels.chunks(2) {
        for (panel, x) in pair.iter().zip([MARGIN, MARGIN + PANEL_WIDTH]) {
            body += &panel.draw(x, y);
        }
        y += pair.iter().map(Panel::height).fold(0.0, f64::max);
    }

    let Conditions {
        processor,
        cores,
        programs,
        rounds,
        ..
    } = &report.conditions;
    let conditions = escape(&format!(
        "{} · {processor}, {cores} cores",
        programs.join(", ")
    ));
    let (width, height) = (2.0 * (MARGIN + PANEL_WIDTH), y + 16.0);
    let footer = y - 4.0;
    Some(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"
  viewBox="0 0 {width} {height}" role="img" font-family="{FONTS}" font-size="12" fill="{INK}">
<title>{TITLE}</title>
<rect width="100%" height="100%" rx="8" fill="#fff"/>
<text x="{MARGIN}" y="34" font-size="17" font-weight="600">{TITLE}</text>
<text x="{MARGIN}" y="54" fill="{FAINT}">Shorter is better. One worker each, each peer in its best
  set-up. Bars are medians of up to {rounds} rounds; lines span the rounds.</text>
{body}<text x="{MARGIN}" y="{footer}" font-size="11" fill="{FAINT}">{conditions}</text>
</svg>
"##
    ))
}

struct Panel<'a> {
    title: &'static str,
    metric: Metric,
    bars: Vec<&'a Series>,
}

impl<'a> Panel<'a> {
    fn of(entry: &'a Entry) -> Option<Self> {
        let metric = entry.row.headline()?;
        let ours = (entry.results.series(metric)).filter(|s| s.name.product == Product::Weir);
        let peers: Vec<_> = [Product::Nginx, Product::Haproxy, Product::Envoy]
            .into_iter()
            .filter_map(|product| entry.results.lowest(metric, |name| name.product == product))
            .collect();
        (!peers.is_empty()).then(|| Self {
            title: entry.row.title(),
            metric,
            bars: ours.chain(peers).collect(),
        })
    }

    fn height(&self) -> f64 {
        56.0 + self.bars.len() as f64 * BAR_PITCH
    }

    fn draw(&self, x: f64, y: f64) -> String {
        let (title, metric) = (escape(self.title), self.metric.label());
        let longest = (self.bars.iter().map(|bar| bar.samples.max())).fold(f64::EPSILON, f64::max);
        let bars: String = (self.bars.iter().enumerate())
            .map(|(n, bar)| self.bar(bar, 24.0 + n as f64 * BAR_PITCH, BAR_WIDTH / longest))
            .collect();
        format!(
            r#"<g transform="translate({x} {y})">
<text font-size="13" font-weight="600">{title}</text>
<text y="16" font-size="11" fill="{FAINT}">{metric}</text>
{bars}</g>
"#
        )
    }

    fn bar(&self, Series { name, samples, .. }: &Series, y: f64, scale: f64) -> String {
        let colour = match name.product {
            Product::Weir => "#1f7ae0",
            _ => "#b6bfc9",
        };
        let [min, median, max] =
            [samples.min(), samples.median(), samples.max()].map(|value| value.max(0.0) * scale);
        let (name, value) = (escape(&name.to_string()), figure(samples.median()));
        let unit = self.metric.unit();
        format!(
            r#"<g transform="translate({LABEL_WIDTH} {y})">
  <text x="-8" y="11" text-anchor="end">{name}</text>
  <rect width="{median:.1}" height="14" rx="2" fill="{colour}"/>
  <path d="M{min:.1} 7H{max:.1}" stroke="{INK}"/>
  <text x="{max:.1}" dx="6" y="11">{value}{unit}</text>
</g>
"#
        )
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

const TITLE: &str = "What a call costs in weir and in general-purpose proxies";
const FONTS: &str = "-apple-system, 'Segoe UI', Helvetica, Arial, 'DejaVu Sans', sans-serif";
const INK: &str = "#1f2328";
const FAINT: &str = "#59636e";

const MARGIN: f64 = 24.0;
const PANEL_WIDTH: f64 = 420.0;
const LABEL_WIDTH: f64 = 150.0;
const BAR_WIDTH: f64 = 190.0;
const BAR_PITCH: f64 = 19.0;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::Results;
    use crate::bench::rows::Row;

    #[test]
    fn bars_start_at_zero_and_show_each_peer_at_its_best() {
        let mut results = Results::default();
        results.record(Product::Weir.plain(), Metric::Cpu, 40.0);
        results.record(Product::Nginx.with("slow"), Metric::Cpu, 80.0);
        results.record(Product::Nginx.with("fast"), Metric::Cpu, 20.0);
        let mut report = Report {
            conditions: Conditions::default(),
            rows: Vec::new(),
        };
        report.add(Row::SmallJson, Ok(results));

        let svg = draw(&report).unwrap();
        assert!(svg.contains("nginx, fast") && !svg.contains("slow"));
        for width in [BAR_WIDTH, BAR_WIDTH / 2.0] {
            assert!(svg.contains(&format!(r#"<rect width="{width:.1}""#)));
        }
    }
}
