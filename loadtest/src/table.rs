//! Plain-text tables.

use std::fmt;

/// Lines of cells, printed in columns that are as wide as their widest cell.
#[derive(Default)]
pub(crate) struct Table(Vec<Vec<String>>);

impl Table {
    pub(crate) fn push(&mut self, cells: impl IntoIterator<Item = impl ToString>) {
        let cells = cells.into_iter().map(|cell| cell.to_string());
        self.0.push(cells.collect());
    }

    fn width(&self, column: usize) -> usize {
        let cells = self.0.iter().filter_map(|line| line.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for cells in &self.0 {
            let line: String = (cells.iter().enumerate())
                .map(|(column, cell)| format!("  {cell:0$}", self.width(column)))
                .collect();
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
