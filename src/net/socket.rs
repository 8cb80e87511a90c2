use std::io::{self, IoSlice};
use std::mem::{self, MaybeUninit};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::limits::budget::MIN_WINDOW;
use crate::wire::rope::Rope;

/// An HTTP/1 connection. It owns no buffer while it is quiet.
pub struct Socket<T> {
    pub io: T,
    /// Read, and not yet consumed.
    pub input: Bytes,
    /// Not yet written.
    pub output: Rope,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket<T> {
    pub fn new(io: T) -> Self {
        Self {
            io,
            input: Bytes::new(),
            output: Rope::default(),
        }
    }

    /// Adds up to `limit` bytes to the input, and returns their count: 0 at the end of the stream.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<io::Result<usize>> {
        if limit > MIN_WINDOW && self.input.is_empty() {
            return self.poll_fill_large(cx, limit);
        }
        // Most polls find nothing or little. The stack costs nothing for those.
        let mut space = [MaybeUninit::uninit(); MIN_WINDOW];
        let mut buffer = ReadBuf::uninit(&mut space[..limit.min(MIN_WINDOW)]);
        ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer))?;
        let read = buffer.filled();
        self.input = match self.input.is_empty() {
            true => Bytes::copy_from_slice(read),
            false => {
                let mut joined = BytesMut::from(mem::take(&mut self.input));
                joined.extend_from_slice(read);
                joined.freeze()
            }
        };
        Poll::Ready(Ok(read.len()))
    }

    /// Writes all the output, in one system call if the socket takes it.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut io = Pin::new(&mut self.io);
        while !self.output.is_empty() {
            let first = self.output.chunk();
            let written = ready!(match first.len() == self.output.len() {
                true => io.as_mut().poll_write(cx, first),
                false => {
                    let mut slices = [IoSlice::new(&[]); 64];
                    let count = self.output.chunks_vectored(&mut slices);
                    io.as_mut().poll_write_vectored(cx, &slices[..count])
                }
            })?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.output.advance(written);
        }
        io.poll_flush(cx)
    }

    /// Lets go of the buffer behind a used-up input.
    #[inline]
    pub fn release_input(&mut self) {
        if self.input.is_empty() {
            self.input = Bytes::new();
        }
    }

    fn poll_fill_large(&mut self, cx: &mut Context<'_>, limit: usize) -> Poll<io::Result<usize>> {
        let mut buffer = BytesMut::with_capacity(limit);
        let count = ready!(tokio_util::io::poll_read_buf(
            Pin::new(&mut self.io),
            cx,
            &mut buffer
        ))?;
        self.input = buffer.freeze();
        Poll::Ready(Ok(count))
    }
}
