"""Imported by a fork server, so that its children share one botocore session with the S3 model already parsed."""

import asyncio
import gc

import fsspec
import s3fs  # noqa: F401
from aiobotocore.session import AioSession


async def load_service_model(session: AioSession) -> None:
    async with session.create_client("s3"):
        pass


session = AioSession()
asyncio.run(load_service_model(session))
fsspec.config.conf["s3"] = {"session": session}
gc.freeze()  # a collection in a child would copy every page
